base: layerwise
compile: true
