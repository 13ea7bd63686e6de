base: backpack
options: {save_memory: true}
listed: false
