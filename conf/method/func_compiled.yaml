base: func
compile: true
