"""Each method's name in the literature, and the colour and line that it has in every figure."""

from collections.abc import Iterable
from itertools import cycle, product
from typing import NamedTuple

from tdtorch._utils.methods import EMPHASIS_OPTIMIZERS
from tdtorch.studies.study import Experiment, get_method_name, list_references


class Style(NamedTuple):
    """How a curve is drawn."""

    label: str
    colour: str
    line: str


# Okabe and Ito's palette, which is distinguishable with any colour vision.
_BLACK, _ORANGE, _SKY, _GREEN = "#000000", "#E69F00", "#56B4E9", "#009E73"
_BLUE, _RED, _PINK, _GREY = "#0072B2", "#D55E00", "#CC79A7", "#888888"
_USER_COLOURS = "#6A3D9A", "#8C510A", "#E7298A", "#999933", "#01665E", "#332288"
_STYLES = {
    "off-pac": ("Off-PAC", _BLACK, "-"),
    "ace": ("ACE", _SKY, "-"),
    "follow-on": ("follow-on trace", _SKY, "-"),
    "semi-gradient": ("semi-gradient", _PINK, "-"),
    "gem": ("GEM", _GREEN, "-"),
    "tdec": ("TDEC", _BLUE, "-"),
    "tderc": ("TDERC", _RED, "-"),
    "td": ("TD", _BLACK, "--"),
    "td-lambda": ("TD(λ)", _GREY, "--"),
    "etd": ("ETD", _SKY, "-"),
    "etd-lambda": ("ETD(λ)", _ORANGE, "-"),
    "gtd2": ("GTD2", _GREEN, "--"),
    "tdc": ("TDC", _BLUE, "--"),
    "tdrc": ("TDRC", _RED, "--"),
    "constant": ("constant, ω", _GREY, "-"),
    "polynomial": ("1/√(t+1)", _SKY, "-"),
    "harmonic": ("1/(1+ωt)", _BLUE, "-"),
    "implicit": ("implicit TD", _PINK, "-"),
    "sqrt-horizon": ("1/√T, averaged", _SKY, "--"),
    "tail-averaged": ("constant, tail-averaged", _GREY, "--"),
    "data-drop": ("data drop, tail-averaged", _PINK, "--"),
    "mixing-averaged": ("ω/τ, averaged", _BLUE, "--"),
    "projected-sqrt": ("projected 1/√T, averaged", _SKY, ":"),
    "projected-constant": ("projected constant, 1/ω", _GREY, ":"),
    "projected-harmonic": ("projected 1/(ω(t+1)), averaged", _BLUE, ":"),
    "exponential": ("exponential", _RED, "-"),
    "regularized": ("regularized exponential", _ORANGE, "-"),
    "fit": ("linear.fit, untuned", _GREEN, "-"),
    "lstd": ("LSTD", _BLACK, ":"),
    "random": ("random policy", _GREY, ":"),
    "zero_action": ("zero action", _GREY, "--"),
    "best_constant": ("best constant", _GREY, "-."),
    "monte_carlo": ("Monte Carlo noise", _GREY, ":"),
    "exact": ("exact", _GREY, "--"),
}
_CONTROL_LABELS = {"gem": "COF-PAC (GEM)"}
REFERENCES = ("random", "zero_action", "best_constant", "monte_carlo", "exact")


def assign_styles(methods: Iterable[str], experiment: Experiment) -> dict[str, Style]:
    """Return each method's style. The user's own methods keep their spelling."""
    references = list_references(experiment.settings["methods"])
    class_names = {get_method_name(x): x[-len(get_method_name(x)) :] for x in references}
    user_styles, styles = cycle(product(("-", "--", "-.", ":"), _USER_COLOURS)), {}
    for method in dict.fromkeys(methods):
        if method not in _STYLES:
            line, colour = next(user_styles)
            styles[method] = Style(class_names.get(method, method), colour, line)
            continue
        label, colour, line = _STYLES[method]
        if experiment.kind in ("control", "online"):
            label = _CONTROL_LABELS.get(method, label)
        elif experiment.kind != "emphasis" and method in EMPHASIS_OPTIMIZERS:
            label += "-ETD"
        styles[method] = Style(label, colour, line)
    return styles
