base: layerwise
compile: true
graph: true
