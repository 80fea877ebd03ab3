"""Linear TD: exact fits with no tuning, sweeps, and your own optimizer in a compiled loop."""

from tdtorch.linear.fitting import fit, fit_emphasis, lstd, lstd_emphasis
from tdtorch.linear.follow_on import FollowOn
from tdtorch.linear.stepping import learn
from tdtorch.linear.sweep import Sweep

__all__ = ["FollowOn", "Sweep", "fit", "fit_emphasis", "learn", "lstd", "lstd_emphasis"]
