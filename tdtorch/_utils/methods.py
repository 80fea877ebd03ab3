"""The table of method names."""

# Method name -> the name of its class in `tdtorch.optim`.
VALUE_OPTIMIZERS = {"td": "TD", "gtd2": "GTD2", "tdc": "TDC", "tdrc": "TDRC"}
EMPHASIS_OPTIMIZERS = {
    "semi-gradient": "EmphasisTD",
    "gem": "GEM",
    "tdec": "TDEC",
    "tderc": "TDERC",
}
FOLLOW_ON = "follow-on"

# Method name -> its state weighting: None for uniform, FOLLOW_ON or an emphasis optimizer's name.
CONTROL_METHODS: dict[str, str | None] = {
    "off-pac": None,
    "ace": FOLLOW_ON,
    **{name: name for name in EMPHASIS_OPTIMIZERS},
}
EVALUATION_METHODS: dict[str, str | None] = {
    **dict.fromkeys(VALUE_OPTIMIZERS),
    "etd": FOLLOW_ON,
    **{name: name for name in EMPHASIS_OPTIMIZERS},
}
