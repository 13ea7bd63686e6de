base: manual
graph: true
