"""A scikit-learn grid search whose fits run in two containers: python examples/joblib_grid_search.py"""

from joblib import parallel_config
from sklearn.datasets import load_digits
from sklearn.model_selection import GridSearchCV
from sklearn.svm import SVC

import reef_azbatch.integrations.joblib  # noqa: F401  (It registers the back end.)

images, digits = load_digits(return_X_y=True)
search = GridSearchCV(SVC(), {"C": [1, 10], "gamma": [0.0001, 0.001]}, cv=3)

with parallel_config(backend="azbatch", n_jobs=2):
    search.fit(images, digits)

print(f"{search.best_params_} scores {search.best_score_:.3f}")
