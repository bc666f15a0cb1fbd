"""The text of Caffe layers, for tests."""


def layer(kind, settings="", name="a", bottom="x", top=None):
    bottoms = "".join(f'bottom: "{blob}" ' for blob in bottom.split())
    tops = "".join(f'top: "{blob}" ' for blob in (top or name).split(" "))
    return f'layer {{ name: "{name}" type: "{kind}" {bottoms} {tops} {settings} }}\n'


def margin(settings="num_output: 3"):
    text = f"largemargin_inner_product_param {{ {settings} weight_filler {{ type: 'msra' }} }}"
    return layer("LargeMarginInnerProduct", text, bottom="x label")


def loss(settings="", bottom="a"):
    return layer("SoftmaxWithLoss", settings, name="loss", bottom=f"{bottom} label")
