name: checks

on:
  push:
    branches: [main]
  pull_request:
  schedule:
    # Only Numba is capped, so a weekly run meets each other dependency's newest release.
    - cron: "17 4 * * 1"

permissions:
  contents: read

jobs:
  test:
    strategy:
      fail-fast: false
      matrix:
        os: [ubuntu-latest, macos-latest, windows-latest]
        python: ["3.14", "3.15"]
    runs-on: ${{ matrix.os }}
    timeout-minutes: 30
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: ${{ matrix.python }}
      - name: Install OpenMP for XGBoost and LightGBM
        if: runner.os == 'macOS'
        run: brew install libomp
      - run: python -m pip install -e ".[test]"
      - name: Install imbalanced-learn, whose requirements would exclude scikit-learn 1.10
        run: python -m pip install --no-deps imbalanced-learn sklearn-compat
      - run: python -m pytest -n auto --dist loadgroup

  lint-and-docs:
    runs-on: ubuntu-latest
    timeout-minutes: 30
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version-file: .python-version
      - run: make lint docs

  newest-numba:
    # pyproject.toml caps Numba. This job shows whether the cap can be raised.
    if: github.event_name == 'schedule'
    runs-on: ubuntu-latest
    timeout-minutes: 30
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version-file: .python-version
      - run: make test-newest-numba
