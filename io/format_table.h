/* One row a format, in the order in which --help lists them. */
FORMAT(archive)
FORMAT(safetensors)
FORMAT(hf)
FORMAT(h5)
