target: gradclock.workloads.models.fields:field
quantity: jacobian
