target: gradclock.sweeps.models.pointnet:pointnet
