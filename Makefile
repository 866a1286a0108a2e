# Every target installs what it needs into .venv: the Python of .python-version, and the versions of requirements.lock.
# PYTHON only bootstraps uv, so any Python 3 will do. uv downloads the required Python if none is installed.
PYTHON ?= python3
UV := $(CURDIR)/.venv-uv/bin/uv
BIN := $(CURDIR)/.venv/bin
export PATH := $(BIN):$(PATH)

.PHONY: demo test export docs check-docs check-install lock

demo: .venv/.demo
	"$(BIN)/diffpost" demo -o out/demo

test: .venv/.dev
	"$(BIN)/ruff" check .
	"$(BIN)/ruff" format --check .
	"$(BIN)/lint-imports" --no-logo
	"$(BIN)/mypy"
	OMP_NUM_THREADS=1 "$(BIN)/nbdev-test" --n-workers 2
	OMP_NUM_THREADS=1 "$(BIN)/pytest" -q -n 2 --dist loadfile

export: .venv/.dev
	"$(BIN)/nbdev-clean"
	"$(BIN)/nbdev-export"

# Needs npm, and Quarto: your own, or the one that .ci/quarto.yml describes.
# KaTeX is copied into the site, so that its maths renders with no network.
docs: .venv/.dev
	npm install --silent --prefix .venv/npm katex@0.19.16
	"$(BIN)/python" tools/build_site.py
	cp -r .venv/npm/node_modules/katex/dist _docs/katex
	"$(BIN)/nbdev-readme"
	perl -pi -e 's#\]\((?:\./)?([^):]+\.ipynb)#](nbs/$$1#g' README.md

# Opens every page of the site that `make docs` built. Needs Chromium or Chrome.
check-docs: .venv/.dev
	DIFFPOST_REQUIRE_PROGRAMS=1 "$(BIN)/pytest" -q -n 2 tests/site/check_site.py

# Installs the last commit into two new environments, from its wheel and from git, and runs each.
check-install: .venv/.dev
	"$(BIN)/pytest" -q tests/install/check_install.py

# Resolves the latest release of every dependency, for all platforms.
lock: .venv-uv/bin/uv
	"$(UV)" pip compile --quiet --universal --upgrade --refresh-package diffpost --no-header --no-annotate \
		--python-version $$(cat .python-version) --extra dev --output-file requirements.lock pyproject.toml

# Runs outside the clone, where pyenv would otherwise require the version in .python-version to be installed.
.venv-uv/bin/uv:
	cd / && $(PYTHON) -m venv --clear "$(CURDIR)/.venv-uv"
	.venv-uv/bin/python -m pip install --quiet --disable-pip-version-check $$(grep '^uv==' requirements.lock)

.venv/.python: .python-version | .venv-uv/bin/uv
	"$(UV)" venv --clear --seed .venv
	touch $@

# Without bytecode, a start-up that cannot write __pycache__ compiles torch again.
.venv/.demo .venv/.dev: .venv/.%: .venv/.python requirements.lock settings.ini | .venv-uv/bin/uv
	"$(UV)" pip install --quiet --python .venv --compile-bytecode --constraint requirements.lock \
		--reinstall-package diffpost --editable '.[$*]'
	touch $@
