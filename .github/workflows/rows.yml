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
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      # Earlier nights: the diff, the trend and the findings to replay come from here.
      - uses: actions/cache/restore@v4
        with:
          path: reports/nightly
          key: nights-${{ inputs.name }}-${{ github.run_id }}-${{ github.run_attempt }}
          restore-keys: nights-${{ inputs.name }}-
      # What the cache or a self-hosted runner's disk calls the latest night is not tonight.
      - if: always()
        run: rm -f reports/nightly/latest
      - id: night
        timeout-minutes: 220 # less than the job's, so that what was judged is still uploaded
        run: make nightly ARGS="--only '$ONLY'"
        env:
          ONLY: ${{ inputs.only }}
      - if: always()
        run: |
          cat reports/nightly/latest/summary.md >> "$GITHUB_STEP_SUMMARY" ||
            { echo "## Broken: the job died before its first row. See its log." >> "$GITHUB_STEP_SUMMARY"; exit 1; }
      - if: always()
        uses: actions/upload-artifact@v4
        with:
          name: rows-${{ inputs.name }}
          path: reports/nightly/latest/
          overwrite: true
      # A job that died earlier may hold only a part of the earlier nights.
      - if: always() && steps.night.outcome != 'skipped'
        uses: actions/cache/save@v4
        with:
          path: reports/nightly
          key: nights-${{ inputs.name }}-${{ github.run_id }}-${{ github.run_attempt }}
