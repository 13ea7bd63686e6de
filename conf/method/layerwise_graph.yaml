base: layerwise
graph: true
