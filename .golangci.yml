version: "2"

run:
  allow-parallel-runners: true

linters:
  default: standard # errcheck, govet, ineffassign, staticcheck, unused
  enable:
    - bidichk
    - copyloopvar
    - depguard
    - durationcheck
    - errorlint
    - gocheckcompilerdirectives
    - gocritic
    - intrange
    - makezero
    - misspell
    - nilnesserr
    - nolintlint
    - reassign
    - revive
    - unconvert
    - usestdlibvars
    - wastedassign
  settings:
    # Imports point one way, down this list:
    #   cmd, bench > internal/tools > weft > engine > plan, launch, ncclexport > control
    #   > sched > transport/* > internal/host > transport, graph > internal/base
    # Each rule names a layer and the files below it. Tests may import anything.
    depguard:
      rules:
        testing:
          files: ["!$test", "!${base-path}/internal/{testing,faulttest}/**"]
          deny:
            - { pkg: github.com/weftccl/weft/internal/testing, desc: only for tests }
            - { pkg: github.com/weftccl/weft/internal/faulttest, desc: only for tests }
        commands:
          files: ["!$test", "!${base-path}/{cmd,bench}/**"]
          deny:
            - { pkg: github.com/weftccl/weft/cmd, desc: a higher layer }
            - { pkg: github.com/weftccl/weft/bench, desc: a higher layer }
        tools:
          files: ["!$test", "!${base-path}/{cmd,bench,internal/tools,internal/testing}/**"]
          deny:
            - { pkg: github.com/weftccl/weft/internal/tools, desc: a higher layer }
        weft:
          files: ["!$test", "${base-path}/{internal/{engine,plan,launch,ncclexport,control,sched,host,base},transport,graph}/**"]
          deny:
            - { pkg: github.com/weftccl/weft$, desc: a higher layer }
        engine:
          files: ["!$test", "${base-path}/{internal/{plan,launch,ncclexport,control,sched,host,base},transport,graph}/**"]
          deny:
            - { pkg: github.com/weftccl/weft/internal/engine, desc: a higher layer }
        plan:
          files: ["!$test", "${base-path}/{internal/{control,sched,host,base},transport,graph}/**"]
          deny:
            - { pkg: github.com/weftccl/weft/internal/plan, desc: a higher layer }
            - { pkg: github.com/weftccl/weft/internal/launch, desc: a higher layer }
            - { pkg: github.com/weftccl/weft/internal/ncclexport, desc: a higher layer }
        control:
          files: ["!$test", "${base-path}/{internal/{sched,host,base},transport,graph}/**"]
          deny:
            - { pkg: github.com/weftccl/weft/internal/control, desc: a higher layer }
        sched:
          files: ["!$test", "${base-path}/{internal/{host,base},transport,graph}/**"]
          deny:
            - { pkg: github.com/weftccl/weft/internal/sched, desc: a higher layer }
        transports: # the back ends import the contract, so it cannot import them
          files: ["!$test", "${base-path}/{internal/{host,base},graph}/**"]
          deny:
            - { pkg: github.com/weftccl/weft/transport/, desc: a higher layer }
        host:
          files: ["!$test", "${base-path}/{internal/base/**,transport/*.go,graph/**}"]
          deny:
            - { pkg: github.com/weftccl/weft/internal/host, desc: a higher layer }
        contracts:
          files: ["!$test", "${base-path}/internal/base/**"]
          deny:
            - { pkg: github.com/weftccl/weft/transport$, desc: a higher layer }
            - { pkg: github.com/weftccl/weft/graph, desc: a higher layer }
    errcheck:
      exclude-functions:
        - (io.Closer).Close
    nolintlint:
      require-explanation: true
      require-specific: true
    revive:
      rules:
        - name: context-as-argument
          arguments: [{ allowTypesBefore: "*testing.T,*testing.B,testing.TB" }]
        - name: error-return
        - name: error-strings
        - name: exported
          arguments: [disableStutteringCheck]
        - name: indent-error-flow
        - name: package-comments
        - name: receiver-naming
        - name: superfluous-else
        - name: unreachable-code
  exclusions:
    presets:
      - std-error-handling # Close, Flush and printing
    rules:
      # Methods of internal types mostly implement a documented interface.
      - path: (^|/)(internal|cmd|bench)/
        linters: [revive]
        text: "exported method"

formatters:
  enable:
    - gofmt
    - goimports
  settings:
    goimports:
      local-prefixes: [github.com/weftccl/weft]

issues:
  max-issues-per-linter: 0
  max-same-issues: 0
