"""Vega-Lite charts. They need no Streamlit, so the HTML report draws them too."""
