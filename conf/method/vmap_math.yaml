base: vmap
options: {math_attention: true}
listed: false
