base: microbatch
options: {parts: 64}
listed: false
