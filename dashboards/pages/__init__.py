"""The Streamlit side: navigation, controls kept in the URL, and drawing blocks."""
