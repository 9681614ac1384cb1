"""Label one picture, as a user of timm would. usage: peer_timm_one.py NAME PICTURE"""

import sys

import timm
import torch
from PIL import Image

model = timm.create_model(sys.argv[1], pretrained=True).eval()
view = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
with torch.inference_mode():
    print(model(view(Image.open(sys.argv[2]).convert("RGB"))[None]).softmax(1).topk(5))
