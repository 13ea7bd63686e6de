target: gradclock.workloads.models.convolutional:cnn
