/* One row a scheme for weights as others pack them. No option or archive can name it. */
SCHEME(mxfp4_pairs)
SCHEME(mxfp4_columns)
SCHEME(nvfp4_pairs)
SCHEME(nvfp4_pairs_scaled)
SCHEME(nvfp4_columns)
SCHEME(nvfp4_scaled)
SCHEME(mxfp4_packed)
SCHEME(nvfp4_packed)
