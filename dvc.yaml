stages:
  machine:
    desc: Hardware and versions, so that another machine never reuses these timings.
    cmd: gradclock machine out=results/machine.json params=params.yaml
    always_changed: true
    outs:
      - results/machine.json: {cache: false}

  profiler:
    desc: A stamp for each study, so that a change to the profiler retimes only those that explain.
    cmd: python -m gradclock.sweeps.stamps params.yaml results/profiler
    deps: [conf/study, pipeline/gradclock/profiler]
    params: [studies]
    outs:
      - results/profiler: {cache: false}
  measure:
    foreach: ${studies}
    do:
      cmd: gradclock run study=${item} size=${size} out=results/${item} report=false params=params.yaml
      deps:
        - results/machine.json
        - results/profiler/${item}.json
        - conf/workload
        - pipeline/gradclock/checks
        - pipeline/gradclock/commands
        - pipeline/gradclock/devices
        - pipeline/gradclock/methods
        - pipeline/gradclock/quantities
        - pipeline/gradclock/results
        - pipeline/gradclock/runner
        - pipeline/gradclock/sweeps/config
        - pipeline/gradclock/sweeps/models
        - pipeline/gradclock/sweeps/studies.py
        - pipeline/gradclock/torch_ext
        - pipeline/gradclock/host.py
        - pipeline/gradclock/plugins.py
      params:
        - workload
        - quantity
        - method
        - device
        - batch_size
        - layout
        - precision
        - threads
        - ranks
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
      - pipeline/gradclock/sweeps/tracking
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
