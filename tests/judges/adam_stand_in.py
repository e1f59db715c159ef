"""Plain PyTorch in the place of Transformer Engine's FusedAdam."""

import torch


class FusedAdam(torch.optim.Optimizer):
    """Transformer Engine's keeps the step in each group, where torch's keeps it in each state."""

    def __init__(self, params, lr, betas, eps, weight_decay, bias_correction=True, **unused):
        settings = {"lr": lr, "betas": betas, "eps": eps, "weight_decay": weight_decay}
        super().__init__(params, settings | {"bias_correction": bias_correction})

    @torch.no_grad()
    def step(self):
        for group in (group for group in self.param_groups if group["params"]):
            assert group["bias_correction"]
            states = [self.state[parameter] for parameter in group["params"]]
            for parameter, state in zip(group["params"], states, strict=True):
                for moment in {"exp_avg", "exp_avg_sq"} - state.keys():
                    state[moment] = torch.zeros_like(parameter)
            pairs = [
                (p, s) for p, s in zip(group["params"], states, strict=True) if p.grad is not None
            ]
            torch.optim._functional.adamw(
                [p for p, _ in pairs],
                [p.grad for p, _ in pairs],
                [state["exp_avg"] for _, state in pairs],
                [state["exp_avg_sq"] for _, state in pairs],
                [],
                [torch.tensor(float(group.get("step", 0))) for _ in pairs],
                amsgrad=False,
                beta1=group["betas"][0],
                beta2=group["betas"][1],
                lr=group["lr"],
                weight_decay=group["weight_decay"],
                eps=group["eps"],
                maximize=False,
            )
            group["step"] = group.get("step", 0) + 1
