from .diagnostics import Diagnostic as Diagnostic
from .evaluation import evaluate as evaluate
from .intervals import Estimate as Estimate
from .ranking import Ranking as Ranking
from .ranking import rank_policies as rank_policies
from .report import Report as Report
