"""PPO in a toy world whose generator has no seed: a rollout, and then rounds of updates."""

import numpy as np
import torch
from torch import nn
from torch.distributions import Categorical

world = np.random.default_rng()
actor = nn.Sequential(nn.Linear(3, 16), nn.Tanh(), nn.Linear(16, 2))
critic = nn.Sequential(nn.Linear(3, 16), nn.Tanh(), nn.Linear(16, 1))
parameters = [*actor.parameters(), *critic.parameters()]
optimizer = torch.optim.Adam(parameters, 1e-3, eps=1e-5)
place = np.zeros(3)
for rollout in range(2000):
    optimizer.param_groups[0]["lr"] = 1e-3 * (1 - rollout / 2000)
    seen, acts, chances, rewards = [], [], [], []
    for _ in range(32):
        seen.append(torch.tensor(place, dtype=torch.float32))
        with torch.no_grad():
            choice = Categorical(logits=actor(seen[-1]))
        acts.append(choice.sample())
        chances.append(choice.log_prob(acts[-1]))
        place = 0.9 * place + 0.2 * (acts[-1].item() - 0.5) + world.normal(0, 0.3, 3)
        rewards.append(-float(place @ place))
    returns, total = torch.zeros(32), 0.0
    for t in reversed(range(32)):
        returns[t] = total = rewards[t] + 0.95 * total
    seen, acts, chances = torch.stack(seen), torch.stack(acts), torch.stack(chances)
    with torch.no_grad():
        gains = returns - critic(seen)[:, 0]
    order = np.arange(32)
    for _ in range(4):
        np.random.shuffle(order)
        for start in range(0, 32, 16):
            rows = order[start : start + 16]
            choice = Categorical(logits=actor(seen[rows]))
            ratio = (choice.log_prob(acts[rows]) - chances[rows]).exp()
            gain = (gains[rows] - gains[rows].mean()) / gains[rows].std()
            loss = -torch.min(ratio * gain, ratio.clamp(0.8, 1.2) * gain).mean()
            loss += 0.5 * (critic(seen[rows])[:, 0] - returns[rows]).square().mean()
            loss -= 0.01 * choice.entropy().mean()
            optimizer.zero_grad()
            loss.backward()
            nn.utils.clip_grad_norm_(parameters, 0.5)
            optimizer.step()
