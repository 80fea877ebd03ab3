from .actor_critic import ActorCritic as ActorCritic
from .checkpoint_io import AtomicCheckpointIO as AtomicCheckpointIO
from .off_policy_evaluation import OffPolicyEvaluation as OffPolicyEvaluation
from .population import PopulationModule as PopulationModule
from .settings import ControlSettings as ControlSettings
from .settings import EvaluationSettings as EvaluationSettings
from .settings import LogSettings as LogSettings
from .settings import OnlineSettings as OnlineSettings
