"""A user who has transformers and PEFT, and no fourier-act. Usage: python without_library.py FOLDER

It tries each model folder in FOLDER, and leaves what happened in FOLDER/outcomes.pt.
"""

import copy
import pickle
import sys
from pathlib import Path

import torch
import transformers
from transformers import AutoConfig, AutoModel, AutoModelForCausalLM

TRUST = {"trust_remote_code": True}


def curves(model):
    return [each for name, each in model.named_parameters() if name.endswith("coefficients")]


def logits(model):
    return model.eval()(tokens).logits.detach()


def refusal(call, *arguments, **options):
    try:
        call(*arguments, **options)
    except Exception as error:
        return f"{type(error).__name__}: {error}"


def use(folder):
    model = AutoModelForCausalLM.from_pretrained(folder, **TRUST)
    outcome = {"class": type(model), "logits": logits(model), "curves": len(curves(model))}
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    model(tokens, labels=tokens).loss.backward()
    optimizer.step()
    model.save_pretrained(again := folder.with_suffix(".again"))
    outcome["tuned"] = logits(model)
    outcome["again"] = logits(AutoModelForCausalLM.from_pretrained(again, **TRUST))
    return outcome


def other_routes(folder):
    import peft

    config = AutoConfig.from_pretrained(folder, **TRUST)
    model = AutoModelForCausalLM.from_pretrained(folder, config=config, **TRUST)
    narrow = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.bfloat16, **TRUST)
    (built := AutoModelForCausalLM.from_config(config)).load_state_dict(model.state_dict())
    adapted = peft.get_peft_model(copy.deepcopy(model), peft.LoraConfig())
    models = model, built, pickle.loads(pickle.dumps(model)), adapted.merge_and_unload()
    stock = transformers.LlamaForCausalLM.from_pretrained
    return {
        "logits": list(map(logits, models)),
        "curves": [curves(each) for each in (*models, narrow)],
        "without a head": curves(AutoModel.from_pretrained(folder, **TRUST)),
        "stock": logits(AutoModelForCausalLM.from_pretrained(root / "stock")),
        "refusals": [
            refusal(AutoModelForCausalLM.from_pretrained, folder),
            refusal(AutoModelForCausalLM.from_pretrained, folder, attn_implementation="eager"),
            refusal(AutoModelForCausalLM.from_pretrained, folder.with_suffix(".again")),
            refusal(stock, folder, **TRUST),
            refusal(stock, folder, config=config),
        ],
        "adapter": refusal(peft.PeftModel.from_pretrained, stock(root / "stock"), root / "adapter"),
    }


if __name__ == "__main__":
    del sys.path[0]  # this folder
    sys.modules["fourier_act"] = None  # Importing it then fails, as if it were not installed.
    tokens = torch.load((root := Path(sys.argv[1])) / "tokens.pt")
    outcomes = {each.name: use(each) for each in sorted((root / "loads").iterdir())}
    for each in (root / "refused").iterdir():
        outcomes[each.name] = refusal(AutoModelForCausalLM.from_pretrained, each, **TRUST)
    outcomes["routes"] = other_routes(root / "loads" / "shared")
    torch.save(outcomes, root / "outcomes.pt")
