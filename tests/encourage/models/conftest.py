import pytest

import encourage
from encourage import scenarios


@pytest.fixture(scope="session")
def onboarding_fit():
    return encourage.longbet_encourage(scenarios.onboarding().pilot(n=300, seed=11).panel, seed=1)


@pytest.fixture(scope="session")
def saasify_forest():
    data = scenarios.saasify(seed=11)
    return data, encourage.causal_forest(data, covariates=scenarios.SAASIFY_COVARIATES, draws=100, warmup=200, seed=1)
