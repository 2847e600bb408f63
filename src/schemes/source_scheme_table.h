/* One row a scheme that only decodes, for weights as others pack them. No option or archive can name it. */
