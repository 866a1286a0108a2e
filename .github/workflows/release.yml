name: Release

on:
  push:
    tags: ["v*"]

permissions:
  contents: read

jobs:
  test:
    uses: ./.github/workflows/ci.yml

  build:
    runs-on: ubuntu-24.04
    steps:
      - uses: actions/checkout@v7
      - uses: actions/setup-python@v7
        with:
          python-version-file: .python-version
      - name: Check the tag against the version
        run: |
          version=$(python -c 'import diffpost; print(diffpost.__version__)')
          if [ "$GITHUB_REF_NAME" != "v$version" ]; then
            echo "::error::The tag is $GITHUB_REF_NAME, and the package's version is $version"
            exit 1
          fi
      - run: python -m pip install --constraint requirements.lock build
      - run: python -m build
      - uses: actions/upload-artifact@v7
        with:
          name: dist
          path: dist

  publish:
    needs: [test, build]
    runs-on: ubuntu-24.04
    environment: pypi
    permissions:
      id-token: write  # Trusted publishing: PyPI takes this job's identity, and no token is stored
    steps:
      - uses: actions/download-artifact@v8
        with:
          name: dist
          path: dist
      - uses: pypa/gh-action-pypi-publish@release/v1
