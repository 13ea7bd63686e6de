base: vmap
options: {chunk_size: 16}
listed: false
