name: some rows of the nightly matrix
on:
  workflow_call:
    inputs:
      name: { type: string, required: true }
      only: { type: string, required: true }
      runner: { type: string, required: true }
jobs:
  run:
    runs-on: ${{ fromJSON(inputs.runner) }}
    timeout-minutes: 240
    concurrency: nightly-${{ inputs.name }} # for each job, so that a runner which is offline holds up no other row
    steps:
      - uses: actions/checkout@3d3c42e5aac5ba805825da76410c181273ba90b1 # v7.0.1
      - if: runner.environment == 'github-hosted'
        uses: actions/setup-python@5fda3b95a4ea91299a34e894583c3862153e4b97 # v7.0.0
        with:
          python-version: "3.11"
      # Earlier nights: the diff, the trend and the findings to replay come from here.
      - uses: actions/cache/restore@27d5ce7f107fe9357f9df03efb73ab90386fccae # v5.0.5
        with:
          path: reports/nightly
          key: nights-${{ inputs.name }}-${{ github.run_id }}-${{ github.run_attempt }}
          restore-keys: nights-${{ inputs.name }}-
      # The cache may have been evicted, or have missed a night.
      - run: python3 .github/earlier_nights.py "rows-$NAME" reports/nightly
        env:
          NAME: ${{ inputs.name }}
          GITHUB_TOKEN: ${{ github.token }}
      # What the cache or a self-hosted runner's disk calls the latest night is not tonight.
      - if: always()
        run: rm -f reports/nightly/latest
      - id: night
        timeout-minutes: 220 # less than the job's, so that what was judged is still uploaded
        run: make nightly ARGS="--only '$ONLY' --job '$JOB'"
        env:
          ONLY: ${{ inputs.only }}
          JOB: ${{ github.run_id }} # the same when the job is run again
      - if: always()
        run: |
          cat reports/nightly/latest/summary.md >> "$GITHUB_STEP_SUMMARY" ||
            { echo "## Broken: the job died before its first row. See its log." >> "$GITHUB_STEP_SUMMARY"; exit 1; }
      - if: always()
        uses: actions/upload-artifact@bbbca2ddaa5d8feaa63e36b76fdaad77386f024f # v7.0.0
        with:
          name: rows-${{ inputs.name }}
          path: reports/nightly/latest/
          overwrite: true
      # A job that died earlier may hold only a part of the earlier nights.
      - if: always() && steps.night.outcome != 'skipped'
        uses: actions/cache/save@27d5ce7f107fe9357f9df03efb73ab90386fccae # v5.0.5
        with:
          path: reports/nightly
          key: nights-${{ inputs.name }}-${{ github.run_id }}-${{ github.run_attempt }}
