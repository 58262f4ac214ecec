"""The theorem checks and the experiments of Basri et al. (2019), written on the public API.

Each experiment is a module of `ntkspec.paper.experiments` with:

- `CLAIM`, what the source reports;
- `PRESETS`, its settings by preset;
- `measure(settings, context)`, which returns its numbers;
- `tables(numbers)` and `draw(numbers)`, which show them;
- `differences(settings)`, which says how the settings differ from the source's.
"""

PRESETS = ("quick", "cpu", "paper")
EXPERIMENTS = {
    "decay": "Each frequency decays as (1 − ηλ)^t",
    "fig1": "A network fills a gap in its data smoothly",
    "fig2": "A deep network learns the low frequency first",
    "fig3": "Without bias, even frequencies stand in for an odd one",
    "fig4": "Without bias, the low odd frequencies come last",
    "fig6": "Steps to converge against frequency on the circle",
    "fig7": "Steps to converge on the sphere, and decay in higher dimension",
    "fig8": "Steps to converge under cross-entropy",
    "eq14": "The generalisation bound grows linearly with frequency",
    "cao": "Degrees are learnt in order in ten dimensions",
    "lazy": "Where the theory ends: the gap by width and amplitude",
    "equalized": "Under the equalised loss, the steps grow as k², k or 1",
    "density": "Where points are denser, a frequency is learnt sooner",
    "noisy_labels": "A network learns the digits before their wrong labels",
    "modular": "Modular addition, which the kernel cannot learn and the network does",
}
# The package that an experiment needs, and the extra of ntkspec that installs it.
EXTRAS = {"noisy_labels": ("mlxtend", "mnist")}
