from .base import Algorithm as Algorithm
from .config import ActorCriticConfig as ActorCriticConfig
from .config import PolicyEvaluationConfig as PolicyEvaluationConfig
from .config import SoftActorCriticConfig as SoftActorCriticConfig
from .emphatic_actor_critic import EmphaticActorCritic as EmphaticActorCritic
from .policy_evaluation import PolicyEvaluation as PolicyEvaluation
from .soft_actor_critic import SoftActorCritic as SoftActorCritic
