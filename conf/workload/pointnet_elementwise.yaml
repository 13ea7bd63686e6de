target: gradclock.workloads.models.pointnet:pointnet_elementwise
