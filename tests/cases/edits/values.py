"""Q-learning from a replay buffer, with a target network that is renewed every 500 steps."""

import copy
import random
from collections import deque

import torch
import torch.nn.functional as F
from torch import nn

online = nn.Sequential(nn.Linear(4, 24), nn.ReLU(), nn.Linear(24, 3))
target = copy.deepcopy(online)
optimizer = torch.optim.Adam(online.parameters(), 1e-3)
memory, state = deque(maxlen=5000), torch.zeros(4)
for step in range(1, 100_000):
    action = random.randrange(3) if random.random() < 0.2 else int(online(state).argmax())
    following = 0.8 * state + 0.3 * torch.randn(4) + 0.1 * (action - 1)
    memory.append((state, torch.tensor(action), -following.square().sum(), following))
    state = following
    if len(memory) < 32:
        continue
    before, taken, reward, after = map(torch.stack, zip(*random.sample(memory, 32), strict=True))
    goal = reward + 0.9 * target(after).max(1).values
    loss = F.smooth_l1_loss(online(before).gather(1, taken[:, None])[:, 0], goal)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    if step % 500 == 0:
        target.load_state_dict(online.state_dict())
