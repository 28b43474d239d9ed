# docs/releasing.md describes these jobs and the settings that they need.
name: Release

on:
  push:
    tags: ["v[0-9]*"]
  workflow_dispatch: # builds and tests, but publishes nothing

permissions: {}

# One at a time, so that an older list of releases cannot replace a newer index.
concurrency:
  group: release-${{ github.event_name }}

jobs:
  pure:
    name: Build the sdists and pure wheels
    runs-on: ubuntu-latest
    timeout-minutes: 15
    permissions:
      contents: read
    steps:
      - uses: actions/checkout@3d3c42e5aac5ba805825da76410c181273ba90b1 # v7.0.1
        with:
          persist-credentials: false
      - uses: actions/setup-python@6d4fd22b20465ccc0f7354476588e8df7c9ca0e0 # v7.1.0
        with:
          python-version: "3.12"
      - run: pip install build==1.6.1 scikit-build-core twine==7.0.0
      - name: Build
        run: |
          for source in common packages/{llm-kernels,kernels,kernels-ascend}; do
            python -m build --outdir dist "$source"
          done
          # Isolation would install torch, which an sdist does not need.
          for source in packages/kernels-{cpu,cuda,cuda12,rocm,xpu}; do
            python -m build --sdist --no-isolation --skip-dependency-check --outdir dist "$source"
          done
          twine check dist/*
      - name: Compare the tag with the version
        if: github.event_name == 'push'
        run: |
          if [ ! -f "dist/llm_kernels-${GITHUB_REF_NAME#v}.tar.gz" ]; then
            echo "::error::The tag $GITHUB_REF_NAME is not the version in kernels_common/__init__.py"
            exit 1
          fi
      - uses: actions/upload-artifact@cf430e030ddbb5b0abf93d22962f4752f3646cd9 # v7.0.2
        with:
          name: dist-pure
          path: dist
          if-no-files-found: error

  native:
    name: Build kernels-${{ matrix.backend }}
    needs: pure
    runs-on: ${{ vars.BUILD_RUNNER || 'ubuntu-latest' }}
    timeout-minutes: 120
    permissions:
      contents: read
    strategy:
      fail-fast: false
      matrix:
        include:
          - { backend: cpu, image: manylinux_2_28 }
          - { backend: cuda, image: "pytorch/manylinux2_28-builder:cuda13.0" }
          - { backend: cuda12, image: "pytorch/manylinux2_28-builder:cuda12.8" }
          - { backend: rocm, image: "pytorch/manylinux2_28-builder:rocm7.2" }
          # oneAPI 2026.0: a later compiler may use symbols that torch 2.13's runtime lacks.
          - { backend: xpu, image: "pytorch/manylinux2_28-builder:xpu-v2.13.0-rc1" }
    steps:
      - name: Make room for the image
        if: runner.environment == 'github-hosted' && matrix.backend != 'cpu'
        run: sudo rm -rf /usr/local/lib/android /usr/share/dotnet /usr/local/.ghcup
      - uses: actions/checkout@3d3c42e5aac5ba805825da76410c181273ba90b1 # v7.0.1
        with:
          persist-credentials: false
      - uses: actions/setup-python@6d4fd22b20465ccc0f7354476588e8df7c9ca0e0 # v7.1.0
        with:
          python-version: "3.12"
      - run: pip install cibuildwheel==4.4.0
      - name: Build, repair and audit
        run: cibuildwheel --config-file .github/cibuildwheel.toml --output-dir dist "$PACKAGE"
        env:
          PACKAGE: packages/kernels-${{ matrix.backend }}
          CIBW_MANYLINUX_X86_64_IMAGE: ${{ matrix.image }}
      - uses: actions/upload-artifact@cf430e030ddbb5b0abf93d22962f4752f3646cd9 # v7.0.2
        with:
          name: dist-${{ matrix.backend }}
          path: dist
          if-no-files-found: error

  # Its artifact is not among dist-*, since a test session wants one wheel of each package.
  arm:
    name: Build and test kernels-cpu for aarch64
    needs: pure
    runs-on: ubuntu-24.04-arm
    timeout-minutes: 60
    permissions:
      contents: read
    steps:
      - uses: actions/checkout@3d3c42e5aac5ba805825da76410c181273ba90b1 # v7.0.1
        with:
          persist-credentials: false
      - uses: actions/setup-python@6d4fd22b20465ccc0f7354476588e8df7c9ca0e0 # v7.1.0
        with:
          python-version: "3.12"
      - run: pip install cibuildwheel==4.4.0
      - name: Build, repair and audit
        run: cibuildwheel --config-file .github/cibuildwheel.toml --output-dir dist "$PACKAGE"
        env:
          PACKAGE: packages/kernels-cpu
          CIBW_MANYLINUX_AARCH64_IMAGE: manylinux_2_28
      - uses: actions/upload-artifact@cf430e030ddbb5b0abf93d22962f4752f3646cd9 # v7.0.2
        with:
          name: arm-cpu
          path: dist
          if-no-files-found: error
      - uses: actions/download-artifact@9000827ccba6bdab643e8b6fd33ac0654aef8333 # v8.0.2
        with:
          name: dist-pure
          path: dist
      - run: .ci/run test-wheels -- cpu

  test:
    name: nox -s ${{ matrix.session }}
    needs: native
    runs-on: ubuntu-latest
    timeout-minutes: 60
    permissions:
      contents: read
    strategy:
      fail-fast: false
      matrix:
        session:
          - test-wheels -- cpu
          - test-installs -- --built
          - test-installs -- --built --matrix python3.10 python3.13
    steps:
      - uses: actions/checkout@3d3c42e5aac5ba805825da76410c181273ba90b1 # v7.0.1
        with:
          persist-credentials: false
      - uses: actions/setup-python@6d4fd22b20465ccc0f7354476588e8df7c9ca0e0 # v7.1.0
        with:
          # The last is the default.
          python-version: |
            3.10
            3.13
            3.11
      - uses: actions/download-artifact@9000827ccba6bdab643e8b6fd33ac0654aef8333 # v8.0.2
        with:
          pattern: dist-*
          merge-multiple: true
          path: dist
      - run: xargs .ci/run <<< "$SESSION"
        env:
          SESSION: ${{ matrix.session }}

  devices:
    name: Test kernels-${{ matrix.backend }} on its device
    needs: native
    if: vars.DEVICE_RUNNERS != '' && vars.DEVICE_RUNNERS != '[]'
    runs-on: [self-hosted, "${{ matrix.backend }}"]
    timeout-minutes: 90
    permissions:
      contents: read
    strategy:
      fail-fast: false
      matrix:
        backend: ${{ fromJSON(vars.DEVICE_RUNNERS || '["none"]') }}
    steps:
      - uses: actions/checkout@3d3c42e5aac5ba805825da76410c181273ba90b1 # v7.0.1
        with:
          persist-credentials: false
      - uses: actions/download-artifact@9000827ccba6bdab643e8b6fd33ac0654aef8333 # v8.0.2
        with:
          pattern: dist-*
          merge-multiple: true
          path: dist
      # The runner's own Python, which has the vendor's build of torch.
      - run: python3 -m nox -s test-wheels -- "$BACKEND"
        env:
          BACKEND: ${{ matrix.backend }}

  release:
    name: Create the GitHub release
    needs: [test, arm, devices]
    # A skipped job would skip those after it, so these three state what they need.
    if: >-
      !cancelled() && github.event_name == 'push' && needs.test.result == 'success'
      && needs.arm.result == 'success'
      && contains(fromJSON('["success", "skipped"]'), needs.devices.result)
    runs-on: ubuntu-latest
    timeout-minutes: 15
    permissions:
      contents: write # creates the release
    steps:
      - uses: actions/download-artifact@9000827ccba6bdab643e8b6fd33ac0654aef8333 # v8.0.2
        with:
          pattern: "{dist,arm}-*"
          merge-multiple: true
          path: dist
      - run: gh release create "$GITHUB_REF_NAME" dist/* --verify-tag --generate-notes
        env:
          GH_REPO: ${{ github.repository }}
          GH_TOKEN: ${{ github.token }}

  index:
    name: Publish the package index
    needs: release
    if: ${{ !cancelled() && needs.release.result == 'success' }}
    runs-on: ubuntu-latest
    timeout-minutes: 15
    permissions:
      contents: read
      pages: write # deploys the index
      id-token: write # proves to Pages where the deployment comes from
    environment:
      name: github-pages
      url: ${{ steps.pages.outputs.page_url }}simple/
    steps:
      - uses: actions/checkout@3d3c42e5aac5ba805825da76410c181273ba90b1 # v7.0.1
        with:
          persist-credentials: false
      - name: Index every release
        run: |
          gh api --paginate "repos/$GITHUB_REPOSITORY/releases" --jq '.[]' > releases.jsonl
          python3 -m devtools.index site/simple < releases.jsonl
          grep -qF "/download/$GITHUB_REF_NAME/" site/simple/kernels/index.html
        env:
          GH_TOKEN: ${{ github.token }}
      - uses: actions/upload-pages-artifact@fc324d3547104276b827a68afc52ff2a11cc49c9 # v5.0.0
        with:
          path: site
      - id: pages
        uses: actions/deploy-pages@368f82528645a54fb793d4d04e342629a3f51346 # v5.0.1

  pypi:
    name: Publish ${{ matrix.package }} on PyPI
    needs: release
    if: ${{ !cancelled() && needs.release.result == 'success' }}
    runs-on: ubuntu-latest
    timeout-minutes: 15
    permissions:
      id-token: write # trusted publishing
    strategy:
      fail-fast: false
      matrix:
        # All but `kernels`, which is Hugging Face's there.
        package:
          - kernels-common
          - llm-kernels
          - kernels-cpu
          - kernels-cuda
          - kernels-cuda12
          - kernels-rocm
          - kernels-xpu
          - kernels-ascend
    # PyPI lets one workflow and environment create only one new project.
    environment: pypi-${{ matrix.package }}
    steps:
      - uses: actions/download-artifact@9000827ccba6bdab643e8b6fd33ac0654aef8333 # v8.0.2
        with:
          pattern: "{dist,arm}-*"
          merge-multiple: true
          path: all
      - run: mkdir dist && mv "all/${PACKAGE//-/_}"-* dist
        env:
          PACKAGE: ${{ matrix.package }}
      - uses: pypa/gh-action-pypi-publish@7245906fb61fa33a13554f9d5fb856fe61758086 # v1.14.3
        with:
          skip-existing: true # lets a job that failed halfway run again
