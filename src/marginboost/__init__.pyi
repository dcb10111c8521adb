from . import plot as plot
from .boosting.estimator import AdaBoostClassifier as AdaBoostClassifier
from .boosting.optimum import optimal_margin as optimal_margin
from .ensemble.model import Ensemble as Ensemble
from .ensemble.staged import StagedScores as StagedScores
from .importers.registry import import_model as import_model
from .importers.votes import Votes as Votes
from .loading import load as load
from .present.report.page import report as report
from .runtime.errors import InputError as InputError
from .sources.files.data_file import DataFile as DataFile
from .tracking.bounds import tail_bound as tail_bound
from .tracking.compare import compare as compare
from .tracking.contributions import contributions as contributions
from .tracking.diagnose import diagnose as diagnose
from .tracking.diagnose import margin_paths as margin_paths
from .tracking.margins import crossings as crossings
from .tracking.margins import margins as margins
from .tracking.results.comparison import Comparison as Comparison
from .tracking.results.contributions.sample import Contributions as Contributions
from .tracking.results.margins import Margins as Margins
from .tracking.results.rows import RowDiagnostics as RowDiagnostics
from .tracking.results.trace import Trace as Trace
from .tracking.trace import trace as trace

__version__: str
from .reviewing.segments import weak_segments as weak_segments
