name: nightly
on:
  schedule:
    - cron: "17 2 * * *"
  workflow_dispatch:
permissions:
  contents: read
  actions: read # for the artifacts of earlier nights
jobs:
  hosted:
    strategy:
      fail-fast: false
      matrix:
        row: [cpu-2.8.0, cpu-2.13.0, cpu-2.16.0, cpu-nightly, xla-2.9.0]
    uses: ./.github/workflows/rows.yml
    with:
      name: ${{ matrix.row }}
      only: ${{ matrix.row }}*
      runner: '["ubuntu-latest"]'
  cuda:
    if: vars.CONFORM_CUDA == 'true'
    uses: ./.github/workflows/rows.yml
    with:
      name: cuda
      only: "cuda-*"
      runner: '["self-hosted", "cuda"]'
  tpu:
    if: vars.CONFORM_TPU == 'true'
    uses: ./.github/workflows/rows.yml
    with:
      name: tpu
      only: "tpu-*"
      runner: '["self-hosted", "tpu"]'
  index:
    if: always()
    needs: [hosted, cuda, tpu]
    runs-on: ubuntu-latest
    steps:
      - uses: actions/checkout@3d3c42e5aac5ba805825da76410c181273ba90b1 # v7.0.1
      - uses: actions/setup-python@5fda3b95a4ea91299a34e894583c3862153e4b97 # v7.0.0
        with:
          python-version: "3.11"
      - uses: actions/download-artifact@3e5f45b2cfb9172054b4087a40e8e0b5a5461e7c # v8.0.1
        with:
          pattern: rows-*
          path: reports/rows
      # Only the trend depends on these.
      - run: python .github/earlier_nights.py trend "$RUNNER_TEMP/trend"
        continue-on-error: true
        env:
          GITHUB_TOKEN: ${{ github.token }}
      # The matrix file says which rows are due, so one whose job left nothing is broken and fails this step.
      - run: |
          only='cpu-*,xla-*'
          if [ "$CUDA" = true ]; then only="$only,cuda-*"; fi
          if [ "$TPU" = true ]; then only="$only,tpu-*"; fi
          make nightly ARGS="--collect reports/rows --history '$RUNNER_TEMP/trend' --only '$only' --out reports/index"
        env:
          CUDA: ${{ vars.CONFORM_CUDA == 'true' }}
          TPU: ${{ vars.CONFORM_TPU == 'true' }}
      - if: always()
        run: |
          cat reports/index/summary.md >> "$GITHUB_STEP_SUMMARY" ||
            { echo "## Broken: tonight has no index. See this job's log." >> "$GITHUB_STEP_SUMMARY"; exit 1; }
      - if: always()
        uses: actions/upload-artifact@bbbca2ddaa5d8feaa63e36b76fdaad77386f024f # v7.0.0
        with:
          name: nightly
          path: reports
          overwrite: true
      - if: always()
        uses: actions/upload-artifact@bbbca2ddaa5d8feaa63e36b76fdaad77386f024f # v7.0.0
        with:
          name: trend
          path: reports/index/night.json
          overwrite: true
