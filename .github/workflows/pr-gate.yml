# Posts the commit status `pr-gate`. It blocks nothing until that is a required check: see docs/guides/pr-gate.md.
# Its token can write, so it never checks out or runs a pull request's code.
name: PR gate

on:
  issue_comment:
    types: [created, edited, deleted]
  workflow_run:
    workflows: [PR gate events]
    types: [completed]
  schedule:
    - cron: "23 * * * *"
  merge_group:

permissions: {}

jobs:
  # A pull request that has a merge conflict, or edits pr-gate-events.yml, may gain the label and wake nothing.
  changed:
    if: github.event_name == 'schedule'
    runs-on: ubuntu-latest
    timeout-minutes: 5
    permissions:
      contents: read
      pull-requests: read
    outputs:
      numbers: ${{ steps.list.outputs.numbers }}
    steps:
      - id: list
        env:
          GH_TOKEN: ${{ github.token }}
        # Three hours, as GitHub may delay or drop a scheduled run. A matrix has 256 jobs at most.
        run: |
          search="label:ai-generated updated:>=$(date -u -d '3 hours ago' +%FT%TZ)"
          numbers=$(gh pr list --repo "$GITHUB_REPOSITORY" --search "$search" --limit 256 --json number --jq 'map(.number)')
          echo "numbers=$numbers" >> "$GITHUB_OUTPUT"

  judge:
    needs: changed
    if: >-
      !cancelled() && !failure() && needs.changed.outputs.numbers != '[]' && github.event_name != 'merge_group'
      && (github.event_name != 'issue_comment' || github.event.issue.pull_request)
    strategy:
      fail-fast: false
      matrix:
        number: ${{ fromJSON(needs.changed.outputs.numbers || '[0]') }} # With 0, the event gives the number.
    runs-on: ubuntu-latest
    timeout-minutes: 10
    permissions:
      contents: read
      issues: read
      pull-requests: read
      statuses: write
    # One at a time for each pull request, so that an older result never lands on a newer one.
    concurrency:
      group: pr-gate-${{ matrix.number || github.event.issue.number || github.event.workflow_run.display_title }}
    steps:
      # In another repository, check out your copy of safepoint here, with `repository` and a fixed `ref`.
      - uses: actions/checkout@v5
        with:
          ref: ${{ github.event.repository.default_branch }}
          persist-credentials: false
      - uses: actions/setup-python@v6
        with:
          python-version: "3.12"
      - run: python -m pip install --quiet . && safepoint --version
      - name: Judge
        env:
          GITHUB_TOKEN: ${{ github.token }}
          NUMBER: ${{ matrix.number || github.event.issue.number || github.event.workflow_run.display_title }}
        # Blocked is the status's to say. A failed job would stay red after the approval.
        run: safepoint pr-gate --repo "$GITHUB_REPOSITORY" --pr "$NUMBER" --status pr-gate || [ $? -eq 1 ]

  # A pull request joins a merge queue only once it has passed, but the queue's own commit needs the status too.
  queue:
    if: github.event_name == 'merge_group'
    runs-on: ubuntu-latest
    timeout-minutes: 5
    permissions:
      statuses: write
    steps:
      - env:
          GH_TOKEN: ${{ github.token }}
        run: gh api "repos/$GITHUB_REPOSITORY/statuses/$GITHUB_SHA" -f state=success -f context=pr-gate
