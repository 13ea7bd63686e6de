base: microbatch
options: {parts: 16}
listed: false
