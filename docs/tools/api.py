"""The API reference, from the docstrings. A missing name or argument is an error."""

import functools
import inspect
import re

import meta_rl
from docs.tools.markdown import table
from meta_rl.util.keys import meanings

# Each public name, with the methods that a user calls or writes in brackets after it.
SECTIONS = {
    "Runs": """Run(create open resume train iterations test progress collect tester) Sweep(run)
        report plot load_policy Agent(__call__ reset adapt to_torch)""",
    "Writing an env": """
        TaskFamily(start transition observe noise succeeded diagnostics set_task get_task)
        MujocoFamily(reward_terms observe terminated position succeeded measures model_fields start
            controls privileged goal_place paint use_fast_physics)
        RandomPhysics check_env make_env Randomized WithTask History NormalizedEnv normalize""",
    "Task families": " ".join(f"envs.{name}" for name in meta_rl.envs.NAMED),
    "Training by hand": """Trainer(train iterations save) Tester(train)
        MAMLSampler(update_tasks set_tasks obtain_samples) MetaSampler
        set_seed set_threads set_device restore""",
    "Writing an effect": "Transform(on_reset on_step code) Copies Step",
    "Writing a method": """
        Method(iterate update_normalizers adapted as_control state_dict load_state_dict parts join)
        Actor(act draw_noise) TimeStep
        Workers(sample map sum) Shard Adam(step) gae""",
    "Writing a gradient method": """
        MAMLAlgo(outer_loss adapt optimize_policy meta_gradient state_dict load_state_dict)
        AdamMAML TrustRegionMAML Stage(mean parameter)
        losses.log_likelihood losses.likelihood_ratio losses.clipped losses.dice
        Gaussian(log_prob kl entropy) Categorical MultiCategorical""",
    "Algorithms": """ProMP PPOMAML TRPOMAML VPGMAML DICEMAML VPG_DICEMAML TRPO_DICEMAML
        DynamicsCAVIA PPO TRPO NPG VPG RL2 VariBAD Identify RMA SAC PEARL""",
    "Policies": """Policy(get_action get_actions likelihood_ratio get_param_values set_param_values
            switch_to_pre_update head sample acting_params add_parameter normalized tensor copy)
        GaussianMLPPolicy CategoricalMLPPolicy MetaGaussianMLPPolicy MetaCategoricalMLPPolicy
        RecurrentPolicy BeliefPolicy EstimatingPolicy StudentPolicy SquashedPolicy PosteriorPolicy
        GaussianContextPolicy CategoricalContextPolicy GaussianModelPolicy CategoricalModelPolicy
        CNN""",
    "Processors": """MAMLSampleProcessor(process_samples) MetaSampleProcessor
        SampleProcessor SingleSampleProcessor
        DiceMAMLSampleProcessor DiceMetaSampleProcessor DiceSampleProcessor
        WithOuterCritic TrialProcessor EstimateProcessor ReplayProcessor GAILProcessor
        VALORProcessor WithContexts""",
    "Baselines": """Baseline(values fit_values fit predict) LinearFeatureBaseline
        LinearScaledBaseline LinearSketchBaseline LinearTimeBaseline ZeroBaseline MLPBaseline
        TaskCritic EstimateCritic""",
    "Episodes and datasets": """Episodes(paths row_sums) Ending Dataset(of arrays)
        load_dataset save_dataset utils.discount_cumsum""",
    "Offline": """OfflineRun(create resume train controller) Ensemble(train step)
        CRR(train act) PLAS BehaviourCloning ARCPlanner(__call__ reset)""",
    "Logs": """LogWriter(write close) logger.configure logger.logkv logger.logkvs logger.getkvs
        logger.dumpkvs logger.log logger.get_dir logger.save_itr_params utils.ClassEncoder""",
    "Errors": "UserError EnvError TrainingDiverged",
}
INTRODUCTION = """# Python API

<!-- Written by docs/tools/api.py. -->

Import each of these names from `meta_rl`. This page is made from their docstrings, so `help` shows
the same text. Shapes are given in brackets, as in [tasks, steps]. The defaults are those of the
constructors, which a preset or the name of an algorithm may replace.
"""


def find(name):
    return functools.reduce(getattr, name.split("."), meta_rl)


def parameters(thing):
    """Those that have a name of their own. A class that only inherits Python's has none."""
    if inspect.isclass(thing):
        thing = thing.__new__ if issubclass(thing, tuple) else thing.__init__
        if not inspect.isfunction(thing) or thing.__module__ in ("enum", "json.encoder"):
            return []
    found = inspect.signature(thing).parameters.values()
    hidden = "self", "_cls", "others", *([] if "args" in meanings(thing) else ["args"])
    return [p for p in found if p.name not in hidden]


def default(parameter):
    if parameter.default is parameter.empty or repr(parameter.default) == "<required>":
        return ""
    named = callable(parameter.default) or repr(parameter.default) == "<factory>"
    return "none" if named else f"`{parameter.default!r}`"


def described(name, thing):
    """Its signature, its prose, and a table of its arguments."""
    owners = thing.__mro__[::-1] if inspect.isclass(thing) else [thing]
    known = {key: text for owner in owners for key, text in meanings(owner).items()}
    words, rows = [], []
    for parameter in parameters(thing):
        if parameter.name not in known:
            raise ValueError(f"no docstring explains the argument {parameter.name} of {name}")
        words += ["*"] if parameter.kind is parameter.KEYWORD_ONLY and "*" not in words else []
        words.append(
            f"*{parameter.name}" if parameter.kind is parameter.VAR_POSITIONAL else parameter.name
        )
        rows.append([f"`{parameter.name}`", default(parameter), known[parameter.name]])
    prose = re.split(r"\n\n(?:Args|Attributes):\n", inspect.getdoc(thing))[0]
    parts = [f"`{name}({', '.join(words)})`\n"] if words or inspect.isroutine(thing) else []
    parts.append(prose.replace("<", "&lt;") + "\n")
    parts += [table(["Argument", "Default", "Meaning"], rows)] if rows else []
    if attributes := meanings(thing, "Attributes"):
        parts.append(
            table(["Attribute", "Meaning"], [[f"`{k}`", v] for k, v in attributes.items()])
        )
    return "\n".join(parts)


def base_of(thing, shown):
    """A sentence on the nearest class above it that the page has shown."""
    bases = thing.__mro__[1:] if inspect.isclass(thing) else ()
    name = next((shown[base] for base in bases if base in shown), None)
    return [f"It extends {link(name)}.\n"] if name else []


def link(name):
    return f"[`{name}`](#{name.lower().replace('.', '')})"


def page():
    parts, shown, covered = [INTRODUCTION], {}, set()
    for title, entries in SECTIONS.items():
        parts.append(f"## {title}\n")
        for name, methods in re.findall(r"([\w.]+)(?:\(([^)]*)\))?", entries):
            parts.append(f"### {name}\n")
            covered.add(name.partition(".")[0])
            if (thing := find(name)) in shown:
                parts.append(f"This is another name for {link(shown[thing])}.\n")
                continue
            parts += [described(name, thing), *base_of(thing, shown)]
            shown[thing] = name
            for method in (f"{name}.{word}" for word in methods.split()):
                parts += [f"#### `{method}`\n", described(method, find(method))]
    if missing := set(meta_rl.__all__) - covered:
        raise ValueError(f"the API reference lacks {sorted(missing)}")
    return "\n".join(parts)
