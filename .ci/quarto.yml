# The Quarto that builds the site. Run it through `micromamba run`: being on PATH is not enough for it.
name: quarto
channels: [conda-forge]
dependencies: [quarto=1.9.38]
