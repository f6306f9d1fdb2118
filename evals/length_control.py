"""alpaca-eval's length-controlled win rate, as a program: JSON in, JSON out.

Importing alpaca-eval reads .env files and reconfigures logging and scikit-learn, so it gets its own process.
"""

import io
import json
import os
import sys

if __name__ == "__main__":
    os.environ["PYTHON_DOTENV_DISABLED"] = "1"
    import pandas
    from alpaca_eval.metrics import glm_winrate

    annotations, gamed = json.load(sys.stdin)
    # The library would download the newest df_gamed.csv. We give it the pinned one.
    glm_winrate.hf_hub_download = lambda **_: io.StringIO(gamed)
    frame = pandas.DataFrame(annotations).assign(generator_1="baseline", generator_2="model")
    metrics = glm_winrate.get_length_controlled_winrate(frame, save_weights_dir=None)
    print(json.dumps([float(metrics["length_controlled_winrate"]), float(metrics["lc_standard_error"])]))
