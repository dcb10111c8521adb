"""Write the manual's example into the current directory: simulated loans, and a model of them.

The model has three faults on purpose. It is boosted for too many rounds, it uses `postcode`, which
is pure noise, and it lacks `channel`, although loans from brokers default more often.
"""

import numpy as np
import pandas as pd
import xgboost as xgb

N_LOANS = 12_000
FEATURES = ["income", "debt_ratio", "late_payments", "postcode"]

rng = np.random.default_rng(0)
loans = pd.DataFrame(
    {
        "income": rng.lognormal(10.5, 0.5, N_LOANS).round(),
        "debt_ratio": rng.beta(2, 4, N_LOANS).round(3),
        "late_payments": rng.poisson(0.6, N_LOANS),
        "postcode": rng.integers(1000, 9999, N_LOANS),
        "channel": rng.choice(["branch", "online", "broker"], N_LOANS, p=[0.5, 0.35, 0.15]),
    }
)
log_odds = 11 + 6 * loans["debt_ratio"] + loans["late_payments"] - 1.5 * np.log(loans["income"])
log_odds += 1.2 * (loans["channel"] == "broker")
loans["default"] = (rng.logistic(size=N_LOANS) < log_odds).astype(int)

samples = {"train": loans[:6000], "validation": loans[6000:8000], "test": loans[8000:]}
for name, rows in samples.items():
    rows.to_csv(f"{name}.csv", index=False)

model = xgb.XGBClassifier(n_estimators=300, max_depth=4, learning_rate=0.2)
model.fit(samples["train"][FEATURES], samples["train"]["default"])
model.save_model("model.json")
print("Wrote model.json, train.csv, validation.csv and test.csv.")
