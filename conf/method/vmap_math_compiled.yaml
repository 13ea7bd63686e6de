base: vmap
options: {math_attention: true}
compile: true
listed: false
