"""Small models with the attribute names and results of the authors' MMVP, OpenSTL's and ESRGAN's blocks."""

import torch
from torch import nn
from torch.nn import functional as F


def conv(inputs, outputs, stride=1, bias=True):
    return nn.Conv2d(inputs, outputs, 3, stride, 1, bias=bias)


class Block(nn.Module):
    def __init__(self, width=4, growth=2, depth=4, slope=0.2, bias=True):
        super().__init__()
        self.depth = depth
        for k in range(depth):
            self.add_module(
                f"conv{k + 1}", conv(width + k * growth, growth if k < depth - 1 else width, 1, bias)
            )
        self.lrelu = nn.LeakyReLU(slope)

    def branch(self, x):
        for k in range(1, self.depth):
            x = torch.cat([x, self.lrelu(getattr(self, f"conv{k}")(x))], 1)
        return getattr(self, f"conv{self.depth}")(x)

    def forward(self, x):
        return 0.2 * self.branch(x) + x


class Rrdb(nn.Module):
    def __init__(self, name="RDB", block=Block, **settings):
        super().__init__()
        for k in 1, 2, 3:
            self.add_module(f"{name}{k}", block(**settings))

    def forward(self, x):
        y = x
        for block in self.children():
            y = block(y)
        return 0.2 * y + x


class InTime(nn.Module):
    def __init__(self, width, padding, norms):
        super().__init__()
        self.conv3d = nn.Conv3d(width, width, 3, padding=(padding, 1, 1))
        if norms:
            self.bn3d = nn.BatchNorm3d(width)

    def forward(self, x):
        y = self.conv3d(x.transpose(1, 2))
        return F.leaky_relu(self.bn3d(y) if hasattr(self, "bn3d") else y).transpose(1, 2)


class Core(nn.Module):
    def __init__(self, m, steps, ahead, direct, norms):
        super().__init__()
        sizes = {
            "_pre_1": (m, m),
            "_pre_2": (m, m),
            "1_1": (m, m, 2),
            "2_1": (m, 2 * m, 2),
            "3_1": (3 * m, m),
        }
        for suffix, size in (sizes | {"4_1": (m, m)}).items():
            self.add_module(f"conv{suffix}", conv(*size))
            if norms:
                self.add_module(f"bn{suffix}", nn.BatchNorm2d(size[1]))
        self.conv3d_1, self.ahead, self.direct = InTime(m, 1, norms), ahead, direct
        if direct:
            self.conv_translate = nn.Sequential(nn.Conv2d(steps * m, ahead * m, 1), nn.LeakyReLU())
            self.bn_translate = nn.BatchNorm2d(ahead * m)
            single = nn.Sequential(conv(2 * m, 2 * m), nn.LeakyReLU())
            self.temporal_layer = InTime(2 * m, 1, norms) if ahead > 1 else single
        else:
            self.conv3d_2 = InTime(2 * m, 0, norms)

    def block(self, suffix, x):
        y = getattr(self, f"conv{suffix}")(x.flatten(0, 1))
        y = getattr(self, f"bn{suffix}")(y) if hasattr(self, f"bn{suffix}") else y
        return F.leaky_relu(y).unflatten(0, x.shape[:2])

    def forward(self, x):
        a = self.conv3d_1(self.block("1_1", self.block("_pre_2", self.block("_pre_1", x))))
        if self.direct:
            skip = self.bn_translate(self.conv_translate(a.flatten(1, 2))).unflatten(1, (self.ahead, -1))
            y = self.block("2_1", skip)
            y = self.temporal_layer(y) if self.ahead > 1 else self.temporal_layer(y[:, 0])[:, None]
        else:
            skip, y = a.max(1, keepdim=True).values, self.conv3d_2(self.block("2_1", a))
        y = self.block("3_1", torch.cat([F.interpolate(y, (y.shape[2], *skip.shape[3:])), skip], 2))
        return self.block("4_1", F.interpolate(y, (y.shape[2], *x.shape[3:]))).flatten(0, 1)


class Predictor(nn.Module):
    def __init__(self, stem, grid, observed, ahead, direct, norms=True, m=4):
        super().__init__()
        self.stem, (self.mx_h, self.mx_w) = stem, grid
        self.add_module(stem, conv(1, m, bias=False))
        self.predictor = Core(m, observed - 1, ahead, direct, norms)
        self.out_conv = conv(m, 1, bias=False)

    def forward(self, logits, softmax=False, res=None):
        clips, steps, rows, patches = logits.shape
        x = getattr(self, self.stem)(logits.transpose(1, 2).reshape(-1, 1, self.mx_h, self.mx_w))
        embedding = self.predictor(x.unflatten(0, (-1, steps)))
        future = self.out_conv(embedding).reshape(clips, rows, -1, patches).transpose(1, 2)
        return normalised(future) if softmax else future, embedding


class Encoder(nn.Module):
    def __init__(self, inputs, scales, unused):
        super().__init__()
        self.stem, self.unused = nn.Sequential(conv(inputs, 4), Rrdb()), unused
        self.downs = nn.ModuleList(conv(4, 4, 2) for _ in range(scales))

    def forward(self, x):
        features = [self.stem(x)]
        for down in self.downs:
            features.append(down(features[-1]).tanh())
        return [None] * self.unused + features[self.unused :]


class Decoder(nn.Module):
    def __init__(self, outputs):
        super().__init__()
        self.mix, self.out = conv(4, 4), conv(4, outputs)

    def forward(self, features):
        x = features[-1]
        for skip in features[-2::-1]:
            x = F.interpolate(x, scale_factor=2) if skip is None else F.interpolate(x, skip.shape[2:]) + skip
            x = self.mix(x).tanh()
        return self.out(x)


def filters():
    return nn.ModuleList(nn.Sequential(conv(4, 3), nn.BatchNorm2d(3), nn.LeakyReLU()) for _ in range(2))


def normalised(logits):
    return (logits - logits.logsumexp((2, 3), keepdim=True)).exp()


def smooth(x, size):
    return F.interpolate(x, tuple(size), mode="bilinear")


def cosines(features, clips):
    patches = features.flatten(2).unflatten(0, (clips, -1))
    unit = patches / (patches.norm(dim=2, keepdim=True) + 1e-6)
    return torch.einsum("btcp,btcq->btpq", unit[:, :-1], unit[:, 1:])


def coarsened(logits, fine, coarse):
    columns = smooth(logits.flatten(0, 1).unflatten(2, fine), coarse).flatten(2)
    rows = F.interpolate(columns.mT.unflatten(2, fine), tuple(coarse), mode="bicubic").flatten(2)
    return rows.mT.unflatten(0, logits.shape[:2])


def moved(images, past, future):
    """Images (B T, C, h, w) along normalised matrices."""
    sources, frames = images.flatten(2).unflatten(0, (len(past), -1)), []
    for chain in future.unbind(1):
        total, weight = 0, 1e-6
        for t in range(past.shape[1], -1, -1):
            total, weight = total + sources[:, t] @ chain, weight + chain.sum(1, keepdim=True)
            chain = past[:, t - 1] @ chain
        frames.append(total / weight)
    return torch.stack(frames, 1).flatten(0, 1).unflatten(2, images.shape[2:])


def moved_features(features, unshuffles, grids, past, future):
    results = []
    for k, x in enumerate(features):
        level = int(k == len(features) - 1)
        cell = unshuffles[k].downscale_factor if k < len(features) - 2 else 1
        if x is not None:
            whole = smooth(x, [n - n % cell for n in x.shape[2:]])
            patches = smooth(F.pixel_unshuffle(whole, cell), grids[level])
            x = smooth(F.pixel_shuffle(moved(patches, past[level], future[level]), cell), x.shape[2:])
        results.append(x)
    return results


def with_frames(host, decoded, raw, grid, past, future, shuffle):
    cell = host.res_unshuffle.downscale_factor
    patches = host.res_unshuffle(F.interpolate(raw, [cell * n for n in grid]))
    frames = F.pixel_shuffle(F.pixel_shuffle(moved(patches, past, future), cell), shuffle)
    return torch.cat([decoded, F.interpolate(frames, decoded.shape[2:])], 1)


def unshuffles(scales):
    return nn.ModuleList(nn.PixelUnshuffle(2**k) for k in range(scales - 1, 0, -1))


class Authors(nn.Module):
    def __init__(self, observed=4, ahead=1, direct=False, norms=True, scales=3, unused=1, **config):
        super().__init__()
        self.config = dict(
            mat_size=[[4, 4], [2, 2]], shuffle_setting=True, filter_block=True, res_cat_img=True
        )
        self.config |= config
        self.prev_len, self.n_channel, self.factor = observed, 3, 2 if self.config["shuffle_setting"] else 1
        self.encoder, self.decoder = Encoder(3 * self.factor**2, scales, unused), Decoder(3 * self.factor**2)
        self.filter_block_proj = filters()
        self.predictor = Predictor("in_conv", self.config["mat_size"][0], observed, ahead, direct, norms)
        self.feat_unshuffle, self.res_unshuffle = unshuffles(scales), nn.PixelUnshuffle(2 ** (scales - 1))
        self.enhancer = conv(6 if self.config["res_cat_img"] else 3, 3)

    def clip(self, extra=(0, 0)):
        cell = self.factor * self.res_unshuffle.downscale_factor
        size = [cell * n + more for n, more in zip(self.config["mat_size"][0], extra, strict=True)]
        return torch.rand(2, self.prev_len + 1, *size, 3)

    def logits(self, features, clips):
        return cosines(features, clips)

    def forward(self, input_image, update_sim_matrix=True, inference=False):
        grids, size = self.config["mat_size"], input_image.shape[2:4]
        raw = F.pixel_unshuffle(input_image.flatten(0, 1).movedim(3, 1), self.factor)
        features = self.encoder(raw)
        self.feat_res = [None if x is None else x.shape[2:] for x in features]
        last = features[-2:]
        if self.config["filter_block"]:
            last = [
                f(smooth(x, grid)) for f, x, grid in zip(self.filter_block_proj, last, grids, strict=True)
            ]
        logits = [self.logits(x, len(input_image)) for x in last]
        predicted = self.predictor(logits[0][:, : self.prev_len - 1], softmax=False, res=None)[0]
        future = [normalised(predicted), normalised(coarsened(predicted, *grids))]
        past = [normalised(x[:, : self.prev_len - 1]) for x in logits]
        decoded = self.decoder(moved_features(features, self.feat_unshuffle, grids, past, future))
        stacked = decoded = F.pixel_shuffle(decoded, self.factor)
        if self.config["res_cat_img"]:
            stacked = with_frames(self, decoded, raw, grids[0], past[0], future[0], self.factor)
        return {
            "gt_sim_matrix": [normalised(x[:, self.prev_len - 1 :]) for x in logits if not inference],
            "vis_sim_matrix": [normalised(x) for x in logits if not inference],
            "pred_sim_matrix": future,
            "recon_img": F.interpolate(self.enhancer(stacked), size).movedim(1, 3),
            "middle_recon_img": F.interpolate(decoded, size).movedim(1, 3),
            "teacher_feat": [],
            "student_feat": [],
        }

    def long_term_forward(self, frames):
        for _ in range(2):
            following = self.forward(frames[:, -self.prev_len :], inference=True)["recon_img"]
            frames = torch.cat([frames, following[:, None]], 1)
        return frames[:, -2:]


class Filter(nn.Module):
    def __init__(self, grids):
        super().__init__()
        self.mat_size, self.filter_block = grids, filters()

    def forward(self, features):
        return [self.filter_block[k](smooth(features[k], self.mat_size[k])) for k in (-2, -1)]


class Motion(nn.Module):
    def __init__(self, grids, observed, ahead):
        super().__init__()
        self.mat_size, self.pre_seq_len = grids, observed
        self.predictor = Predictor("conv1", grids[0], observed, ahead, True)

    def forward(self, filtered, clips):
        past = [cosines(x, clips)[:, : self.pre_seq_len - 1] for x in filtered]
        future = self.predictor(past[0])[0]
        return [normalised(x) for x in past], [
            normalised(x) for x in (future, coarsened(future, *self.mat_size))
        ]


class OpenStl(nn.Module):
    def __init__(self, observed=3, ahead=2, grids=((3, 5), (1, 2))):
        super().__init__()
        self.mat_size = grids
        self.enc, self.filter, self.dec = Encoder(8, 3, 1), Filter(grids), Decoder(8)
        self.hid, self.fuse = Motion(grids, observed, ahead), nn.Module()
        self.fuse.feat_unshuffle, self.res_unshuffle = unshuffles(3), nn.PixelUnshuffle(4)
        self.enhance = conv(4, 2)
        self.enhance.C_in = 2

    def clip(self, extra=(0, 0)):
        size = [8 * n + more for n, more in zip(self.mat_size[0], extra, strict=True)]
        return torch.rand(2, self.hid.pre_seq_len + 2, 2, *size)

    def forward(self, x):
        raw = F.pixel_unshuffle(x.flatten(0, 1), 2)
        features = self.enc(raw)
        past, future = self.hid(self.filter(features), len(x))
        decoded = self.dec(moved_features(features, self.fuse.feat_unshuffle, self.mat_size, past, future))
        stacked = with_frames(self, F.pixel_shuffle(decoded, 2), raw, self.mat_size[0], past[0], future[0], 2)
        images = F.interpolate(self.enhance(stacked), x.shape[3:])
        return images.movedim(1, 3).reshape(len(x), -1, *x.shape[2:])


class BasicConv(nn.Module):
    def __init__(self, inputs, outputs, stride=1, upscale=1):
        super().__init__()
        layer = conv(inputs, outputs * upscale**2, stride)
        self.conv = nn.Sequential(layer, nn.PixelShuffle(upscale)) if upscale > 1 else layer
        self.norm, self.act = nn.GroupNorm(2, outputs), nn.SiLU()
        nn.init.normal_(self.norm.weight), nn.init.normal_(self.norm.bias)

    def forward(self, x):
        return self.act(self.norm(self.conv(x)))


class ConvSC(nn.Module):
    def __init__(self, *args):
        super().__init__()
        self.conv = BasicConv(*args)

    def forward(self, x):
        return self.conv(x)


class Translator(nn.Conv2d):
    def forward(self, x):
        return super().forward(x.view(len(x), -1, *x.shape[3:])).view(x.shape)


class SimVP(nn.Module):
    def __init__(self, frames=3, channels=2, width=8):
        super().__init__()
        self.enc, self.dec, self.hid = nn.Module(), nn.Module(), Translator(frames * width, frames * width, 1)
        self.enc.enc = nn.Sequential(ConvSC(channels, width), ConvSC(width, width, 2))
        self.dec.dec = nn.Sequential(ConvSC(width, width, 1, 2), ConvSC(width, width))
        self.dec.readout = nn.Conv2d(width, channels, 1)

    def clip(self):
        return torch.rand(2, 3, 2, 6, 8)

    def forward(self, x):
        skip = self.enc.enc[0](x.view(-1, *x.shape[2:]))
        y = self.enc.enc[1](skip)
        y = self.hid(y.view(*x.shape[:2], *y.shape[1:])).reshape(y.shape)
        return self.dec.readout(self.dec.dec[1](self.dec.dec[0](y) + skip)).view(x.shape)


def layers():
    """One layer of each kind that is replaced anywhere."""
    return nn.Sequential(nn.Conv2d(4, 4, 5, padding=2, groups=4), Rrdb(), nn.BatchNorm2d(4), Block())
