base: curvlinops
options: {compile: true}
compiles_itself: true
