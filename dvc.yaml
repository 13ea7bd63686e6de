stages:
  machine:
    desc: Hardware and versions, so that another machine never reuses these timings.
    cmd: gradclock machine out=results/machine.json params=params.yaml
    always_changed: true
    outs:
      - results/machine.json: {cache: false}

  measure:
    foreach: ${studies}
    do:
      cmd: gradclock run study=${item} size=${size} out=results/${item} report=false params=params.yaml
      deps:
        - results/machine.json
        - conf/method
        - conf/workload
        - pipeline/gradclock/config
        - pipeline/gradclock/core
        - pipeline/gradclock/devices
        - pipeline/gradclock/diagnose
        - pipeline/gradclock/jobs
        - pipeline/gradclock/measure
        - pipeline/gradclock/methods
        - pipeline/gradclock/quantities
        - pipeline/gradclock/results
        - pipeline/gradclock/verify
        - pipeline/gradclock/workers
        - pipeline/gradclock/workloads
        - pipeline/gradclock/built.py
        - pipeline/gradclock/handlers.py
        - pipeline/gradclock/heartbeat.py
        - pipeline/gradclock/host.py
        - pipeline/gradclock/plugins.py
        - pipeline/gradclock/switches.py
        - pipeline/gradclock/torch_private.py
      params:
        - workload
        - quantity
        - method
        - device
        - batch_size
        - layout
        - precision
        - threads
        - args
        - max_norm
        - seconds
        - workers
        - seed
        - conf/gradclock.yaml:
        - conf/size/${size}.yaml:
        - conf/study/${item}.yaml:
      outs:
        # Uncached, or DVC would restore old timings instead of taking new ones.
        - results/${item}: {cache: false}

  report:
    cmd: gradclock report results out=reports/local params=params.yaml dvc=summary
    deps:
      - results
      - pipeline/gradclock/report
      - pipeline/gradclock/tracking
    params: [studies]
    outs:
      - reports/local/index.html: {cache: false}
      - summary/times.json: {cache: false}
    metrics:
      - summary/metrics.json: {cache: false}

plots:
  - summary/times.json:
      title: Time against batch size
      template: times
      x: batch_size
      y: time_ms
