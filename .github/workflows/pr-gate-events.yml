# Wakes pr-gate.yml. These events run the pull request's copy of a workflow, and from a fork cannot post a status.
# `pull_request_target` would need no second workflow, but GitHub's default policy blocks it in public repositories.
name: PR gate events
# How the gate learns the number: for a fork, the `workflow_run` event does not list the pull request.
run-name: ${{ github.event.pull_request.number }}

on:
  pull_request:
    types: [opened, reopened, synchronize, edited, labeled, unlabeled]
  pull_request_review:
    types: [submitted, edited, dismissed]
  pull_request_review_comment:
    types: [created, edited, deleted]

permissions: {}

jobs:
  wake:
    runs-on: ubuntu-latest
    timeout-minutes: 5
    steps:
      - run: "true"
