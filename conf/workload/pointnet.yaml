target: gradclock.workloads.models.pointnet:pointnet
