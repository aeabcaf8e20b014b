name: nightly
on:
  schedule:
    - cron: "17 2 * * *"
  workflow_dispatch:
permissions:
  contents: read
concurrency: nightly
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
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - uses: actions/download-artifact@v4
        with:
          pattern: rows-*
          path: reports/rows
      # The matrix file says which rows are due, so one whose job left nothing is broken and fails this step.
      - run: |
          only='cpu-*,xla-*'
          if [ "$CUDA" = true ]; then only="$only,cuda-*"; fi
          if [ "$TPU" = true ]; then only="$only,tpu-*"; fi
          make nightly ARGS="--collect reports/rows --only '$only' --out reports/index"
        env:
          CUDA: ${{ vars.CONFORM_CUDA == 'true' }}
          TPU: ${{ vars.CONFORM_TPU == 'true' }}
      - if: always()
        run: |
          cat reports/index/summary.md >> "$GITHUB_STEP_SUMMARY" ||
            { echo "## Broken: tonight has no index. See this job's log." >> "$GITHUB_STEP_SUMMARY"; exit 1; }
      - if: always()
        uses: actions/upload-artifact@v4
        with:
          name: nightly
          path: reports
          overwrite: true
