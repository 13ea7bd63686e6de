target: gradclock.sweeps.models.pointnet:pointnet_elementwise
